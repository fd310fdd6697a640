package main

import (
	"math"
	"slices"
)

// compare measures a row. A row of the speed table gets three more figures, in which more is better:
// its rate over the plain path's rate, its rate over the reference worker's rate, and the reference
// worker's CPU for each message over its own. The plain path runs just before the row and the
// reference worker just after, because a machine's speed drifts.
func compare(r row, withRatios bool, measure func(row) ([]figure, error)) (figures []figure, err error) {
	if r.figures != nil {
		return measure(r)
	}
	none := []figure{{value: math.NaN()}, {value: math.NaN()}}
	plain, reference := none, none
	if withRatios && r.plain().name != r.name {
		if plain, err = measure(r.plain()); err != nil {
			return nil, err
		}
	}
	if figures, err = measure(r); err != nil {
		return nil, err
	}
	r.reference = true
	if withRatios && r.hasReference {
		if reference, err = measure(r); err != nil {
			return nil, err
		}
	}
	const rate, cpu = 0, 1
	return append(figures,
		figure{value: figures[rate].value / plain[rate].value},
		figure{value: figures[rate].value / reference[rate].value},
		figure{value: reference[cpu].value / figures[cpu].value},
	), nil
}

// medians runs a trial count times, and returns the median of each figure.
func medians(count int, trial func() ([]figure, error)) ([]figure, error) {
	runs := make([][]figure, count)
	for i := range runs {
		var err error
		if runs[i], err = trial(); err != nil {
			return nil, err
		}
	}
	figures := slices.Clone(runs[0])
	for i := range figures {
		var values []float64
		for _, run := range runs {
			values = append(values, run[i].value)
		}
		figures[i].value = percentile(values, 50)
	}
	return figures, nil
}

// percentile sorts values, and returns the least that p percent of them do not exceed.
func percentile(values []float64, p int) float64 {
	slices.Sort(values)
	return values[(len(values)*p+99)/100-1]
}
