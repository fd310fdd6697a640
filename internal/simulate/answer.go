package simulate

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/shaper/shaper/shaper"
)

// answerPlaceholder matches a placeholder of an actual cost. Its group is the placeholder's name.
var answerPlaceholder = regexp.MustCompile(`\{(answer[^|}]*)[^}]*\}`)

// withAnswers returns routes whose answers seem to hold the given values, and the values that are left
// for messages. A simulated answer is empty, so each value becomes its placeholder's default.
func withAnswers(routes []shaper.Route, given map[string]string) ([]shaper.Route, map[string]string) {
	routes, left := slices.Clone(routes), maps.Clone(given)
	for i := range routes {
		routes[i].Limits = slices.Clone(routes[i].Limits)
		for j := range routes[i].Limits {
			limit := &routes[i].Limits[j]
			for _, match := range answerPlaceholder.FindAllStringSubmatch(limit.ActualCost, -1) {
				if value, ok := given[match[1]]; ok {
					limit.ActualCost = strings.ReplaceAll(limit.ActualCost, match[0], "{"+match[1]+"|"+value+"}")
					delete(left, match[1])
				}
			}
		}
	}
	return routes, left
}
