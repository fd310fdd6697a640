package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/connect"
	"github.com/shaper/shaper/internal/logging"
	"github.com/shaper/shaper/internal/store"
)

// filePath returns the value of -c.
func filePath(cmd *cobra.Command) string { return cmd.Flag("config").Value.String() }

// loadFile loads the file that -c names.
func loadFile(cmd *cobra.Command, need config.Need) (*config.File, error) {
	return config.Load(filePath(cmd), config.Options{Need: need})
}

// withSpace runs do with a connection to the file's server. With the embedded server and no worker
// running, the command starts a server of its own, which gives way if a worker starts.
func withSpace(cmd *cobra.Command, file *config.File, do func(context.Context, store.Space) error) (err error) {
	defer func() { err = logging.NewMask(file.Secrets).Error(err) }()
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	link, err := connect.ForCommand(ctx, file, cancel)
	if err != nil {
		return err
	}
	defer link.Close()
	err = do(ctx, link.Space)
	switch {
	case link.Denial() != nil:
		return link.Denial()
	case store.IsNoJetStream(err):
		return fmt.Errorf("%w: check that the server has JetStream turned on for this account, and that nats.js_domain is right", err)
	}
	return err
}
