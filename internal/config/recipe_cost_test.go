package config

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/config/recipes"
	"github.com/shaper/shaper/internal/receiver"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/message"
)

// prompt is one request to a model. The API knows its tokens, and shaper sees only its body.
type prompt struct{ characters, input, maxOutput, output float64 }

// tokenMeter is an API's own bucket, which holds a minute's tokens.
type tokenMeter struct{ perMinute, owed, used float64 }

func (m *tokenMeter) left() float64       { return m.perMinute - m.owed }
func (m *tokenMeter) take(tokens float64) { m.owed, m.used = m.owed+tokens, m.used+tokens }

// modelAPI is a strict API that announces nothing. With separateOutput, it counts input on arrival and
// output as it is made. Without, it counts on arrival the larger of the length and the output allowed.
type modelAPI struct {
	separateOutput bool
	input, output  tokenMeter
	calls, refused float64
}

// The test's clock moves in ticks, and the model makes 60 tokens a second.
const (
	tick          = 100 * time.Millisecond
	tokensPerTick = 6
)

func (api *modelAPI) admit(p prompt) bool {
	cost := max(p.characters/4, p.maxOutput)
	if api.separateOutput {
		cost = p.input
	}
	api.calls++
	if cost > api.input.left() || api.separateOutput && api.output.left() <= 0 {
		api.refused++
		return false
	}
	api.input.take(cost)
	return true
}

type alwaysReady struct{}

func (alwaysReady) Reserve(*schedule.Item) bool       { return true }
func (alwaysReady) SameCall(_, _ *schedule.Item) bool { return false }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// recipeRoute returns a scheduler's route that has a recipe's limits.
func recipeRoute(t *testing.T, name string, now schedule.Instant) (*schedule.Route, *schedule.Classifier, *checkpoint.State) {
	text, _ := recipes.Text(name)
	file, err := Parse(name+".toml", text, Options{Need: NeedLimits, IgnoreOverrides: true})
	check(t, err)
	var limits []budget.Limit
	for _, l := range file.Worker.Routes[0].Limits {
		limits = append(limits, budget.Limit{Name: l.Name, Key: l.Key, Cost: l.Cost, ActualCost: l.ActualCost, Config: l.Config})
	}
	classifier, err := schedule.NewClassifier(schedule.Shape{}, limits)
	check(t, err)
	state := checkpoint.New()
	check(t, state.Resume(limits, now))
	route := schedule.NewRoute(classifier, state, nil, 1)
	policy := receiver.Policy{Attempts: 12, Backoff: time.Second, MaxBackoff: time.Minute, MaxConcurrency: 4096}
	check(t, route.SetPolicy(schedule.Policy{Policy: policy, Limits: limits}, alwaysReady{}, nil, now))
	return route, classifier, state
}

// work sends a backlog of prompts through a recipe's limits for an hour of virtual time.
func (api *modelAPI) work(t *testing.T, recipe string, prompts []prompt) {
	now := schedule.Instant(time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC).UnixNano())
	route, classifier, state := recipeRoute(t, recipe, now)
	scheduler := schedule.New()
	scheduler.Attach(route, now)
	field := map[string]string{"openai": "max_output_tokens", "anthropic": "max_tokens"}[recipe]
	for i, p := range prompts {
		body := fmt.Appendf(nil, `{"model":"m","%s":%.0f,"input":"%s"}`, field, p.maxOutput, strings.Repeat("x", int(p.characters)))
		it := &schedule.Item{Message: message.Message{Sequence: uint64(i + 1), Published: time.Unix(0, int64(now)), Body: body}}
		classifier.Classify(it)
		route.Admit(it, now)
	}
	type generation struct {
		call schedule.Call
		made float64
	}
	var running []*generation
	for range time.Hour / tick {
		now += schedule.Instant(tick)
		for _, m := range []*tokenMeter{&api.input, &api.output} {
			m.owed = max(m.owed-m.perMinute*tick.Minutes(), 0)
		}
		running = slices.DeleteFunc(running, func(g *generation) bool {
			p := prompts[g.call.First.Sequence-1]
			api.output.take(min(tokensPerTick, p.output-g.made))
			g.made += tokensPerTick
			if g.made < p.output {
				return false
			}
			answer := message.Answer{Outcome: message.Delivered}
			if body := g.call.NewAnswerReader(); body != nil {
				fmt.Fprintf(body, `{"usage":{"input_tokens":%.0f,"output_tokens":%.0f}}`, p.input, p.output)
				answer.Costs = body.Costs()
			}
			g.call.Done(&answer, now)
			return true
		})
		var work schedule.Work
		for scheduler.Step(now, &work); state.Urgent(); scheduler.Step(now, &work) {
			scheduler.Saved(state, state.Batch(now), true, now)
		}
		for _, call := range work.Calls {
			if api.admit(prompts[call.First.Sequence-1]) {
				running = append(running, &generation{call: call})
			} else {
				call.Done(&message.Answer{Outcome: message.Throttled, Wait: time.Second}, now)
			}
		}
		for _, it := range work.Ended {
			if it.Disposition != nil {
				t.Fatal(it.Disposition.Detail)
			}
			it.Settled()
		}
	}
}

func TestModelRecipesUseTheTokenBudgetAndAreSeldomRefused(t *testing.T) {
	for _, recipe := range []string{"openai", "anthropic"} {
		for name, typical := range map[string]prompt{
			"long prompts":       {characters: 12_000, maxOutput: 300, output: 100},
			"chat":               {characters: 2000, maxOutput: 1024, output: 400},
			"generous allowance": {characters: 1000, maxOutput: 16_000, output: 500},
			"long answers":       {characters: 500, maxOutput: 4096, output: 2500},
		} {
			t.Run(recipe+", "+name, func(t *testing.T) {
				t.Parallel()
				random := rand.New(rand.NewPCG(1, 2))
				around := func(n float64) float64 { return float64(int(n * (0.4 + 1.2*random.Float64()))) }
				prompts := make([]prompt, 2500)
				for i := range prompts {
					characters := around(typical.characters)
					prompts[i] = prompt{characters, float64(int(characters / (3.2 + 1.6*random.Float64()))), typical.maxOutput, around(typical.output)}
				}
				api := modelAPI{separateOutput: recipe == "anthropic", input: tokenMeter{perMinute: 30_000}, output: tokenMeter{perMinute: 8000}}
				api.work(t, recipe, prompts)
				// An hour offers its 60 minutes of tokens, and the full bucket that it starts with.
				used := api.input.used / (61 * api.input.perMinute)
				if api.separateOutput {
					used = max(used, api.output.used/(61*api.output.perMinute))
				}
				refused := api.refused / cmp.Or(api.calls, 1)
				if t.Logf("%.1f%% used, %.2f%% refused", 100*used, 100*refused); used < 0.95 || refused >= 0.01 {
					t.Error("want 95% of the tighter budget used, and under 1% of calls refused")
				}
			})
		}
	}
}
