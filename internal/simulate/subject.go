package simulate

import (
	"fmt"
	"slices"
	"strings"

	"github.com/shaper/shaper/shaper"
)

// DefaultSubject returns a subject for messages that reach a route without being published. It fails if
// the route takes several subjects and its templates depend on which, since any choice would be a guess.
func DefaultSubject(route shaper.Route) (string, error) {
	subjects := subjectsOf(route)
	subject := fillSubject(subjects[0], nil)
	if len(subjects) == 1 && subject == subjects[0] {
		return subject, nil
	}
	for _, p := range slices.Concat(placeholders(route)) {
		if strings.HasPrefix(p.Name, "subject") {
			return "", fmt.Errorf("route %s reads {%s}, so its messages need a subject within %s", route.Name, p.Name, strings.Join(subjects, " or "))
		}
	}
	return subject, nil
}
