package main

import (
	"context"
	"errors"

	"github.com/shaper/shaper/internal/testkit"
)

var referenceWorker = testkit.Program{Name: "reference", Package: "github.com/shaper/shaper/test/bench/reference"}

// programs are the paths of the binaries that a trial runs.
type programs struct{ shaper, reference, server string }

// build puts shaper into dir, so that a test which builds it meanwhile cannot change what is measured.
func build(ctx context.Context, dir string, o options) (p programs, err error) {
	switch {
	case o.bin != "":
		p.shaper = o.bin
	case o.profile != "":
		p.shaper, err = buildWithProfiler(ctx, dir)
	default:
		p.shaper, err = testkit.Shaper.BuildInto(dir)
	}
	var referenceErr, serverErr error
	p.reference, referenceErr = referenceWorker.Build()
	p.server, serverErr = testkit.NATSServer.Build()
	return p, errors.Join(err, referenceErr, serverErr)
}
