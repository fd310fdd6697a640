package config

import (
	"os"
	"regexp"
	"slices"
	"strings"
)

// Text that is valid here can be another tool's way to write a variable, a placeholder or a pattern. It
// would be used as it stands, which the user is unlikely to mean, so it gets a warning. The warnings
// never quote the text, since it may be a password that only looks like a variable.

// lookalike is one such spelling, and what to tell the user.
type lookalike struct {
	shape  *regexp.Regexp
	advice string
}

const (
	useVariable    = " is plain text here: write ${NAME} for an environment variable, or ${file:PATH} for a file"
	usePlaceholder = " is plain text here: write a placeholder with single braces, as in {json.name} or {subject.2}"
)

var (
	// inAnyText applies to every string of the file.
	inAnyText = []lookalike{
		{regexp.MustCompile(`\$\([A-Za-z_][^)]*\)`), "$(…)" + useVariable},
		// Two hex digits after the second % make it an escape in a URL.
		{regexp.MustCompile(`%[A-Z_][A-Z0-9_]{2,}%($|[^0-9A-Fa-f])`), "%NAME%" + useVariable},
		{regexp.MustCompile(`(^|\s)(\$?(?i:env)[:(]|os\.environ/|process\.env\.)["']?[A-Z_]{2}`), "env:NAME" + useVariable},
	}
	// inTemplate applies to templates. Nested doubled braces, as in a GraphQL query, are left alone.
	inTemplate = []lookalike{
		{regexp.MustCompile(`(^|[^{])\{\{-?\s*([.$][\w.]|(json|header|subject|lookup|env)\.)[^{}]*\}\}`), "{{…}}" + usePlaceholder},
		{regexp.MustCompile(`^[^{]*\{\{-?\s*\w[^{}]*\}\}`), "{{…}}" + usePlaceholder},
		{regexp.MustCompile(`<%=.*%>|^\$\.\w[\w.\[\]]*$`), "<%= … %> or $.name" + usePlaceholder},
	}
	// inNonTemplate applies to the strings that messages do not fill in.
	inNonTemplate = []lookalike{
		{regexp.MustCompile(`(^|[^$])\{(\{\s*[.$\w]|(subject|header|json|key|size|lookup)[.|}])`), "is not a template, so what is in braces is used as it stands"},
	}
	// byUse applies to the keys with that use or form in tables.go.
	byUse = map[string][]lookalike{
		"url": {
			{regexp.MustCompile(`/:[A-Za-z_]|<[\w -]+>`), ":name or <name>" + usePlaceholder},
			{regexp.MustCompile(`^[^{]*#|#[^}]*$`), "a # and all that follows it are not sent: write %23 for a plain #"},
		},
		"header":  {{regexp.MustCompile(`(^|\s)<[\w -]+>$`), "<name>" + useVariable}},
		"subject": {{regexp.MustCompile(`(^|\.)\$\d+($|\.)`), "$1" + usePlaceholder}},
	}
	byForm = map[string][]lookalike{
		"filter": {{
			regexp.MustCompile(`(^|[./])[#+%]($|[./])|^[!^]|\$$|[?|\[\](){}\\]`),
			"is matched exactly: the only wildcards are * for one token and > for all that follow",
		}},
		"header": {{regexp.MustCompile(`[*^|+]|\$$`), "is one exact name, not a pattern: list each header"}},
	}

	// pattern matches a glob, a regular expression or a comparison.
	pattern = regexp.MustCompile(`\*|^[\^~]|.\$$|\.[+>]|\\[dws.]|\[[^\]"]+\]|\(\?|\w\|\w|^/.+/i?$|^(!=?|[<>]=?\s*\d)`)

	datePattern  = regexp.MustCompile(`%[YmdHF]`)
	bareVariable = regexp.MustCompile(`\$([A-Za-z_]\w*)(\.?)`)
)

// warnOfLookalikes checks a string as the file has it, before any ${…} is replaced.
func (d *decoder) warnOfLookalikes(t *text, written string, k keySpec, isTemplate bool) {
	if hasBareVariable(written) {
		d.report.warn(t, "%s", "$NAME"+useVariable)
		return
	}
	braces := inNonTemplate
	if k.lookup && !strings.Contains(written, "{{") {
		written = strings.ReplaceAll(written, "{lookup.", "{_")
	}
	if isTemplate {
		braces = inTemplate
		if strings.Contains(written, `{{"`) { // Braces that are doubled to write JSON are meant.
			braces = braces[:1]
		}
	}
	for _, l := range slices.Concat(inAnyText, braces, byUse[k.use], byForm[k.form]) {
		if l.shape.MatchString(written) {
			d.report.warn(t, "%s", l.advice)
			return
		}
	}
}

// hasBareVariable reports whether text has a $NAME. A name in lower case, such as OData's $filter or a
// GraphQL variable, counts only if it is set. The first token of a subject such as $KV.orders does not count.
func hasBareVariable(text string) bool {
	for _, match := range bareVariable.FindAllStringSubmatch(text, -1) {
		name := match[1]
		reserved := match[2] == "." && slices.Contains([]string{"JS", "KV", "SYS", "SRV", "MQTT", "O", "OBJ"}, name)
		if _, set := os.LookupEnv(name); !reserved && (set || len(name) > 1 && name == strings.ToUpper(name)) {
			return true
		}
	}
	return false
}

// warnOfPattern checks text that is compared exactly.
func (r *report) warnOfPattern(t *text, advice string) {
	if t.state == given && pattern.MatchString(t.shown) {
		r.warn(t, "%.80q is matched exactly, not as a pattern: %s", t.shown, advice)
	}
}

// warnOfTemplateInName checks a name in a user's own table, such as json or form.
func (d *decoder) warnOfTemplateInName(entry field, name string) {
	if strings.Contains(name, "{") {
		d.report.warn(entry, "a name is sent as it stands: only values can have placeholders and variables")
	}
}
