package embedded

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
)

const (
	lockFile    = "lock"
	addressFile = "server.json"
	// wantedFile is written at each try by a worker that waits for a command to free the folder.
	wantedFile = "wanted"
	// probeFile is written for a moment, to learn whether a failing disk has recovered.
	probeFile = "probe"
)

// Address is where a worker's server listens. It is only a hint, since a crash leaves it behind: a
// client must compare ServerID with that of the server that answers.
type Address struct {
	URL      string `json:"url"`
	ServerID string `json:"server_id"`
}

// LockedError says that another process has the data folder.
type LockedError struct {
	Dir string
	// Worker is where that process listens. It is nil if the process is a command, or a worker
	// that is still starting.
	Worker *Address
}

func (e *LockedError) Error() string {
	if e.Worker != nil {
		return fmt.Sprintf("the data folder %s is locked by a running worker: stop it, or choose another embedded.data_dir", e.Dir)
	}
	return fmt.Sprintf("the data folder %s is locked by another shaper command: wait for it to end, or stop it", e.Dir)
}

// folder is a locked data folder. Two servers on one folder would corrupt it, and nats-server takes
// no lock of its own. The system frees the lock however the process ends.
type folder struct {
	dir  string
	lock *flock.Flock
}

func lockFolder(dir string) (*folder, error) {
	f := &folder{dir: dir, lock: flock.New(filepath.Join(dir, lockFile))}
	locked, err := false, os.MkdirAll(dir, 0o700)
	if err == nil {
		locked, err = f.lock.TryLock()
	}
	if err != nil {
		return nil, fmt.Errorf("the data folder cannot be used (%w): set embedded.data_dir to one that can be written", err)
	}
	if !locked {
		return nil, &LockedError{Dir: dir, Worker: f.readAddress()}
	}
	f.removeAddress()
	return f, nil
}

// Wanted reports whether a worker is waiting for a data folder that a command has.
func Wanted(dir string) bool {
	info, err := os.Stat(filepath.Join(dir, wantedFile))
	return err == nil && time.Since(info.ModTime()).Abs() < 2*time.Second
}

func (f *folder) unlock() {
	f.removeAddress()
	_ = f.lock.Unlock()
}

func (f *folder) writeAddress(address Address) error {
	text, err := json.Marshal(address)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(f.dir, addressFile), text, 0o600)
}

func (f *folder) readAddress() *Address {
	var address Address
	text, err := os.ReadFile(filepath.Join(f.dir, addressFile))
	if err != nil || json.Unmarshal(text, &address) != nil {
		return nil
	}
	return &address
}

func (f *folder) removeAddress() { _ = os.Remove(filepath.Join(f.dir, addressFile)) }
