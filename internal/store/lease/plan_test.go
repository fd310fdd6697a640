package lease

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/shaper/shaper/internal/proptest"
)

// units reads "a b+c" as two units, each as heavy as it has names.
func units(text string) []Unit {
	var all []Unit
	for field := range strings.FieldsSeq(text) {
		names := strings.Split(field, "+")
		all = append(all, Unit{Names: names, Weight: len(names)})
	}
	return all
}

func TestPlan(t *testing.T) {
	t.Parallel()
	type (
		can     = map[string]string
		places  = map[string]place
		targets = map[string]string
	)
	x, y := place{worker: "X"}, place{worker: "Y"}
	for name, c := range map[string]struct {
		can    can
		places places
		want   targets
	}{
		"free units alternate": {
			can{"X": "a b c", "Y": "a b c"}, nil, targets{"a": "X", "b": "Y", "c": "X"},
		},
		"a difference of one moves nothing": {
			can{"X": "a b c", "Y": "a b c"}, places{"a": y, "b": x, "c": y}, targets{"a": "Y", "b": "X", "c": "Y"},
		},
		"a heavy unit stands against light ones": {
			can{"X": "a b c+d", "Y": "a b c+d"}, nil, targets{"a": "Y", "b": "Y", "c": "X", "d": "X"},
		},
		"a leaving worker gets nothing": {
			can{"X": "", "Y": "a b"}, places{"a": x, "b": x}, targets{"a": "Y", "b": "Y"},
		},
		"a unit in transit is not sent on": {
			can{"X": "a b", "Y": "a b"}, places{"a": {worker: "X", moving: true}, "b": x}, targets{"a": "X", "b": "Y"},
		},
		"a free unit moves before a running one": {
			can{"X": "a b c", "Y": "a b"}, places{"a": x}, targets{"a": "X", "b": "Y", "c": "X"},
		},
		"a silent holder's unit stays": {
			can{"X": "a+b"}, places{"a": {stuck: true}, "b": x}, targets{"a": "", "b": ""},
		},
		"a merged unit goes where most of it is": {
			can{"X": "a+b+c", "Y": "a+b+c"}, places{"a": x, "b": y, "c": y}, targets{"a": "Y", "b": "Y", "c": "Y"},
		},
		"the larger of two rival units wins": {
			can{"X": "a b", "Y": "a+s"}, places{"a": x, "b": x}, targets{"a": "Y", "s": "Y", "b": "X"},
		},
		"of equal rivals, the one in place wins": {
			can{"X": "a+s", "Y": "a+t"}, places{"a": y, "t": y}, targets{"a": "Y", "t": "Y"},
		},
	} {
		workers := map[string][]Unit{}
		for id, text := range c.can {
			workers[id] = units(text)
		}
		if got := plan(workers, c.places); !maps.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestPlanSpreadsEvenlyWithFewestMoves(t *testing.T) {
	t.Parallel()
	proptest.Check(t, func(t *rapid.T) {
		held := rapid.SliceOfN(rapid.IntRange(0, 12), 1, 5).Draw(t, "held")
		var all []Unit
		places, workers := map[string]place{}, map[string][]Unit{}
		add := func(n int, p place) {
			for range n {
				name := fmt.Sprint("r", len(all))
				all, places[name] = append(all, Unit{Names: []string{name}, Weight: 1}), p
			}
		}
		add(rapid.IntRange(0, 12).Draw(t, "free"), place{})
		for i, n := range held {
			add(n, place{worker: fmt.Sprint(i)})
		}
		for i := range held {
			workers[fmt.Sprint(i)] = all
		}

		loads, moves := map[string]int{}, 0
		for name, to := range plan(workers, places) {
			loads[to]++
			if from := places[name].worker; from != "" && from != to {
				moves++
			}
		}
		share, extra, needed := len(all)/len(held), len(all)%len(held), 0
		for id := range workers {
			if loads[id] != share && loads[id] != share+1 {
				t.Fatalf("loads %v", loads)
			}
		}
		slices.Sort(held)
		for i, n := range held {
			if i >= len(held)-extra {
				n--
			}
			needed += max(0, n-share)
		}
		if moves != needed {
			t.Fatalf("%d moves, where %d would do", moves, needed)
		}
	})
}

// However the workers' files differ, and in whatever order names move, the plan is reached and stays.
func TestPlanConverges(t *testing.T) {
	t.Parallel()
	proptest.Check(t, func(t *rapid.T) {
		names, ids := strings.Fields("a b c d e f g"), []string{"X", "Y", "Z"}
		workers, places := map[string][]Unit{}, map[string]place{}
		for _, id := range ids {
			groups := make([][]string, 7)
			for _, name := range names {
				g := rapid.IntRange(0, len(groups)-1).Draw(t, "group")
				groups[g] = append(groups[g], name)
			}
			for _, group := range groups[1:] {
				if len(group) > 0 {
					workers[id] = append(workers[id], Unit{Names: group, Weight: len(group)})
				}
			}
		}
		for _, name := range names {
			places[name] = place{worker: rapid.SampledFrom([]string{"", "X", "Y", "Z"}).Draw(t, "holder")}
		}
		for steps := 0; ; steps++ {
			targets := plan(workers, places)
			wrong := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return places[name].worker == targets[name] })
			if len(wrong) == 0 {
				break
			}
			if steps > 5*len(names) {
				t.Fatalf("still moving %v", wrong)
			}
			name := rapid.SampledFrom(wrong).Draw(t, "move")
			places[name] = place{worker: targets[name]}
		}

		running := map[string]bool{}
		for id, all := range workers {
			for _, unit := range all {
				if !slices.ContainsFunc(unit.Names, func(name string) bool { return places[name].worker != id }) {
					for _, name := range unit.Names {
						running[name] = true
					}
				}
			}
		}
		for name, p := range places {
			if p.worker != "" && !running[name] {
				t.Fatalf("%s is held outside a whole unit", name)
			}
		}
		for _, all := range workers {
			for _, unit := range all {
				if !slices.ContainsFunc(unit.Names, func(name string) bool { return running[name] }) {
					t.Fatalf("%v could run, and does not", unit.Names)
				}
			}
		}
	})
}
