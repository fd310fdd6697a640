package connect

import "github.com/shaper/shaper/internal/embedded"

// Embedded returns the server that this process started for the link, or nil.
func (l *Link) Embedded() *embedded.Server { return l.server }
