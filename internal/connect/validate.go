package connect

import "github.com/shaper/shaper/internal/config"

// Validate reports what would keep a connection from being tried at all, such as a context that does not
// exist or an NKey file with no seed. It uses no network.
func Validate(file *config.File) error {
	if file.UsesEmbedded() {
		return nil
	}
	t, err := resolve(file.NATS)
	if err == nil {
		_, err = hostsOf(t.url)
	}
	return err
}
