package test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var (
	codeBlock    = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	codeSpan     = regexp.MustCompile("`[^`\n]*`")
	headingLine  = regexp.MustCompile(`(?m)^#+ (.*)`)
	linkTarget   = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	notInAnchors = regexp.MustCompile(`[^\pL\pN _-]`)
)

// readProse returns a Markdown page without its blocks of code.
func readProse(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return codeBlock.ReplaceAllString(string(text), "")
}

// anchors returns the anchors that GitHub gives to a page's headings.
func anchors(prose string) map[string]bool {
	found := map[string]bool{}
	for _, heading := range headingLine.FindAllStringSubmatch(prose, -1) {
		base := strings.ReplaceAll(notInAnchors.ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-")
		anchor := base
		for repeat := 1; found[anchor]; repeat++ {
			anchor = fmt.Sprintf("%s-%d", base, repeat)
		}
		found[anchor] = true
	}
	return found
}

func TestLinksInTheManualResolve(t *testing.T) {
	t.Parallel()
	readme := filepath.Join("..", "README.md")
	pages := []string{readme, filepath.Join("..", "CHANGELOG.md")}
	for _, pattern := range []string{"../docs/*.md", "../docs/how-to/*.md"} {
		paths, err := filepath.Glob(filepath.FromSlash(pattern))
		must(t, err)
		pages = append(pages, paths...)
	}
	inReadme := map[string]bool{readme: true}
	for _, page := range pages {
		for _, link := range linkTarget.FindAllStringSubmatch(codeSpan.ReplaceAllString(readProse(t, page), ""), -1) {
			if strings.Contains(link[1], "://") {
				continue
			}
			file, anchor, _ := strings.Cut(link[1], "#")
			target := page
			if file != "" {
				target = filepath.Join(filepath.Dir(page), file)
			}
			if page == readme {
				inReadme[target] = true
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s links to %s, which does not exist", page, link[1])
			} else if anchor != "" && !anchors(readProse(t, target))[anchor] {
				t.Errorf("%s links to %s, but that page has no such heading", page, link[1])
			}
		}
	}
	for _, page := range pages {
		if !inReadme[page] {
			t.Errorf("the README does not link to %s", page)
		}
	}
}
