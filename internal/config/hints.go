package config

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/shaper/shaper/internal/spelling"
)

// syntaxHints recognise the usual ways to break TOML's syntax from the faulty line. The first match wins.
var syntaxHints = []struct {
	line *regexp.Regexp
	fix  string
}{
	{regexp.MustCompile(`^[^"']*[“”„‘’«»]|^[^"']*"[^"]*[“”][^"]*$`), `replace the curly quotes with straight ones (")`},
	{regexp.MustCompile(`^[^"'#]*[\p{Cf}\x{A0}\x{2000}-\x{200A}\x{202F}\x{3000}]`), "the line has a no-break space or an invisible character: type it again"},
	{regexp.MustCompile(`\r`), "save the file with LF or CRLF line ends"},
	{regexp.MustCompile("^\\s*```"), "remove the Markdown fence"},
	{regexp.MustCompile(`^\s*(//|;)`), "a comment starts with #"},
	{regexp.MustCompile(`^\s*("?[\w.-]+"?\s*:|\{|---)`), "this is TOML, not YAML or JSON: write key = value"},
	{regexp.MustCompile(`^[^"']*=\s*\{\s*"?[\w.-]+"?\s*:`), "write = between a key and its value, not a colon"},
	{regexp.MustCompile(`=\s*(True|TRUE|False|FALSE|yes|no)\s*(#|$)`), "write true or false"},
	{regexp.MustCompile(`^[^"'=]*=\s*\d+(,\d{3})+\s*(#|$)`), "write the number without commas"},
	{regexp.MustCompile(`^[^"'=]*=\s*(#|$)`), "give the key a value, or remove it"},
	{regexp.MustCompile(`^[^"'=]*=\s*(\[\s*)?([^\s"'\[{]|\{[^="']*\})[^"']*$`), `text, rates and durations need quotes, as in "10/s" and "30s"`},
	{regexp.MustCompile(`"[^"]*\\[^"\\nt]`), "write a backslash twice, or put the text in 'single quotes'"},
}

// explainSyntax adds a fix to the parser's message. It never quotes the line, which may hold a secret.
func explainSyntax(data []byte, offset int, message string) string {
	line, _, _ := bytes.Cut(data[bytes.LastIndexByte(data[:offset], '\n')+1:], []byte("\n"))
	if !utf8.Valid(line) {
		return "the line is not UTF-8: save the file as UTF-8"
	}
	if r, _ := utf8.DecodeRune(data[offset:]); r >= utf8.RuneSelf && r != utf8.RuneError {
		message = fmt.Sprintf("unexpected character %U", r) // The parser names only its first byte.
	}
	line = line[:min(len(line), 1000)]
	for _, slip := range syntaxHints {
		if slip.line.Match(line) {
			return message + ": " + slip.fix
		}
	}
	return message
}

// explainRepeat returns the error for a header that opens a table a second time.
func explainRepeat(path string, first int) string {
	cause := fmt.Sprintf("the table %q is already on line %d", path, first)
	switch {
	case slices.ContainsFunc(tableKeys(), func(k keySpec) bool { return k.header() == "[["+path+"]]" }):
		return fmt.Sprintf("%s: write [[%s]], with two brackets, for each one", cause, path)
	case strings.HasPrefix(path, "route."):
		return cause + ": a route has only one, and each route starts with [[route]]"
	}
	return cause
}

// nearest returns the choice that word is most likely a slip for, or "".
func nearest(word string, choices []string) string {
	word = fold(word)
	allowed := (len(word) + 3) / 4
	best, least := "", allowed+1
	for _, choice := range choices {
		folded := fold(choice)
		if len(word) > 2*len(folded)+8 {
			continue
		}
		d := spelling.Distance(word, folded)
		if len(word) >= 4 && strings.HasPrefix(folded, word) || strings.HasSuffix(word, "_"+folded) || strings.HasPrefix(word, folded+"_") {
			d = min(d, allowed) // "leaky" for leaky_bucket, "max_attempts" for attempts
		}
		if d < least {
			best, least = choice, d
		}
	}
	return best
}

// didYouMean returns a clause for the end of an error, or "" if no choice is near.
func didYouMean(word string, choices []string) string {
	if near := nearest(word, choices); near != "" {
		return fmt.Sprintf("; did you mean %q?", near)
	}
	return ""
}

// fold gives all the spellings of a word from a fixed list one form.
func fold(word string) string { return strings.ReplaceAll(strings.ToLower(word), "-", "_") }

// either joins words as "a, b or c".
func either(words []string) string {
	if len(words) < 2 {
		return strings.Join(words, "")
	}
	return strings.Join(words[:len(words)-1], ", ") + " or " + words[len(words)-1]
}
