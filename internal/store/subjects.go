package store

// OwnSubjects lists every subject under a namespace that shaper itself publishes to. A route may use any
// other, so a new subject of shaper's must be added here.
func OwnSubjects(namespace string) []string {
	var subjects []string
	for _, s := range []string{"dead.*", "dead_rest.>", "state.>", "parked.>", "history.>", "stream.*", "leases.rollcall", "callers.>", "status", "control"} {
		subjects = append(subjects, namespace+"."+s)
	}
	return subjects
}
