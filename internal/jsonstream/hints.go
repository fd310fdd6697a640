package jsonstream

import (
	"regexp"
	"strings"
)

// formats recognise what users take for JSON by how it starts, and say what to do. The first match wins.
var formats = []struct {
	start  *regexp.Regexp
	advice string
}{
	{regexp.MustCompile(`^\x1f`), "It looks like gzip. Unpack it with: gunzip -c FILE"},
	{regexp.MustCompile(`^PK\x03\x04`), "It looks like a spreadsheet or a zip file. Save it as CSV, and convert that with: mlr --icsv --ojsonl -S cat FILE.csv"},
	{regexp.MustCompile(`^.?\x00`), "It looks like UTF-16 with no byte order mark. Save it as UTF-8."},
	{regexp.MustCompile("^```"), "Remove the Markdown fence."},
	{regexp.MustCompile(`^,`), "Take out the commas between the values, or put [ and ] around them all."},
	{regexp.MustCompile(`^(#|//)`), "JSON has no comments."},
	{regexp.MustCompile(`^[{\[]\s*'`), `JSON has "double quotes". In Python, write each value with json.dumps.`},
	{regexp.MustCompile(`^[{\[]`), ""},
	{regexp.MustCompile(`^[^\n]*\t`), convertTable("TSV", "--itsv", `,delimiter="\t"`)},
	{regexp.MustCompile(`^[^\n,]*;`), convertTable("CSV", "--icsv --ifs ';'", `,delimiter=";"`)},
	{regexp.MustCompile(`^[^\n]*,`), convertTable("CSV", "--icsv", "")},
	{regexp.MustCompile(``), "Convert plain lines with: jq -Rc '{text: .}' FILE\nConvert a CSV with: mlr --icsv --ojsonl -S cat FILE"},
}

func convertTable(name, mlrFlags, pythonArguments string) string {
	return "It looks like " + name + ". Convert it to JSON Lines with either of:\n" +
		"  mlr " + mlrFlags + " --ojsonl -S cat FILE > in.jsonl\n" +
		`  python3 -c 'import csv,json,sys; [print(json.dumps(r)) for r in csv.DictReader(open(sys.argv[1],encoding="utf-8-sig",newline="")` +
		pythonArguments + `)]' FILE > in.jsonl`
}

// notJSON returns the cause of an Error for text that is not JSON. It quotes none of the text.
func notJSON(text []byte, why string) string {
	cause := "it is not JSON: " + why
	for _, format := range formats {
		if format.start.Match(text) {
			return strings.TrimSpace(cause + "\n" + format.advice)
		}
	}
	return cause
}
