package sinks

import "github.com/shaper/shaper/shaper"

var unsent = shaper.Answer{Outcome: shaper.Unsent}

func unusable(err error) shaper.Answer {
	return shaper.Answer{Outcome: shaper.Unusable, Detail: err.Error()}
}

func answerAll(calls []*shaper.Call, answer shaper.Answer) {
	for _, call := range calls {
		call.Answer = answer
	}
}
