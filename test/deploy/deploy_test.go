// Package deploy_test checks the Dockerfile and the files in deploy/ against the product and each other.
package deploy_test

import (
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/testkit"
)

// closing is the time that the files leave, after the shutdown timeout, for acks and the handover.
const closing = 15 * time.Second

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("..", "..", name))
	must(t, err)
	return strings.ReplaceAll(string(text), "\r\n", "\n")
}

// find returns the first group of each match of a pattern that takes a whole line.
func find(t *testing.T, text, pattern string) []string {
	t.Helper()
	var found []string
	for _, match := range regexp.MustCompile("(?m)^"+pattern+"$").FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	if found == nil {
		t.Fatalf("no line matches %s", pattern)
	}
	return found
}

// load loads a file as "run" does, with these NAME=value variables and no others of shaper's.
func load(t *testing.T, text string, variables []string) *config.File {
	t.Helper()
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "NATS_") || strings.HasPrefix(name, "SHAPER_") {
			t.Setenv(name, "")
		}
	}
	for _, variable := range variables {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
	name := filepath.Join(t.TempDir(), "shaper.toml")
	must(t, os.WriteFile(name, []byte(text), 0o600))
	file, err := config.Load(name, config.Options{})
	must(t, err)
	if len(file.Warnings) > 0 {
		t.Errorf("warnings: %v", file.Warnings)
	}
	return file
}

// object has the parts of Kubernetes objects that depend on shaper.
type object struct {
	Kind string
	Data map[string]string
	Spec struct {
		Template struct {
			Spec struct {
				GraceSeconds int `yaml:"terminationGracePeriodSeconds"`
				Containers   []struct {
					Ports []struct {
						Number int `yaml:"containerPort"`
					}
					Mounts []mount `yaml:"volumeMounts"`
				}
			}
		}
	}
}

type mount struct {
	Name    string
	Path    string `yaml:"mountPath"`
	SubPath string `yaml:"subPath"`
}

func manifest(t *testing.T) map[string]object {
	t.Helper()
	objects := map[string]object{}
	for decoder := yaml.NewDecoder(strings.NewReader(read(t, "deploy/kubernetes.yaml"))); ; {
		var o object
		err := decoder.Decode(&o)
		if errors.Is(err, io.EOF) {
			return objects
		}
		must(t, err)
		objects[o.Kind] = o
	}
}

func TestTheManifestFitsTheImageAndItsFileLoads(t *testing.T) {
	dockerfile, objects := read(t, "Dockerfile"), manifest(t)
	pod := objects["Deployment"].Spec.Template.Spec
	container := pod.Containers[0]
	if want := (mount{Name: "file", Path: find(t, dockerfile, `WORKDIR (/etc.*)`)[0]}); !slices.Contains(container.Mounts, want) {
		t.Errorf("the mounts are %v, and only %v is found and reloaded", container.Mounts, want)
	}

	secrets := t.TempDir()
	must(t, os.WriteFile(filepath.Join(secrets, "api-token"), []byte("a-token"), 0o600))
	mounted := container.Mounts[slices.IndexFunc(container.Mounts, func(m mount) bool { return m.Name == "secrets" })].Path
	text := strings.ReplaceAll(objects["ConfigMap"].Data["shaper.toml"], mounted, filepath.ToSlash(secrets))
	file := load(t, text, find(t, dockerfile, `ENV (.*)`))

	if file.UsesEmbedded() {
		t.Error("each replica would run a server, and a limit, of its own")
	}
	if want := net.JoinHostPort("0.0.0.0", strconv.Itoa(container.Ports[0].Number)); file.Admin.Listen != want {
		t.Errorf("it listens on %s, and the probes need %s", file.Admin.Listen, want)
	}
	if grace := time.Duration(pod.GraceSeconds) * time.Second; grace < file.Worker.ShutdownTimeout+closing {
		t.Errorf("a grace period of %v cuts short a shutdown of %v", grace, file.Worker.ShutdownTimeout)
	}
}

func TestTheImageKeepsDataInItsVolume(t *testing.T) {
	dockerfile := read(t, "Dockerfile")
	file := load(t, read(t, "config.example.toml"), find(t, dockerfile, `ENV (.*)`))
	wantDataIn(t, file, find(t, dockerfile, `VOLUME (.*)`)[0])
}

func TestTheUnitKeepsDataWhereItMayWriteAndAwaitsAShutdown(t *testing.T) {
	unit := read(t, "deploy/shaper.service")
	file := load(t, read(t, "config.example.toml"), find(t, unit, `Environment=(.*)`))
	wantDataIn(t, file, path.Join("/var/lib", find(t, unit, `StateDirectory=(.*)`)[0]))

	stop, err := time.ParseDuration(find(t, unit, `TimeoutStopSec=(\d+)`)[0] + "s")
	must(t, err)
	if timeout := file.Worker.ShutdownTimeout; timeout == 0 || stop < timeout+closing {
		t.Errorf("TimeoutStopSec is %v, and the default shutdown timeout %v", stop, timeout)
	}
}

func wantDataIn(t *testing.T, file *config.File, dir string) {
	t.Helper()
	want, err := filepath.Abs(dir)
	must(t, err)
	if file.Embedded.DataDir != want {
		t.Errorf("the data is in %s, not in %s", file.Embedded.DataDir, want)
	}
}

func TestTheImagesBuildGetsEveryPackageThatItNeeds(t *testing.T) {
	packages, err := testkit.Output(exec.Command("go", "list", "-deps", testkit.Shaper.Package))
	must(t, err)
	included := find(t, read(t, ".dockerignore"), `!(.*)`)
	for _, folder := range find(t, packages, `github.com/shaper/shaper/([^/\n]*).*`) {
		if !slices.Contains(included, folder) {
			t.Fatalf(".dockerignore leaves out the folder %s", folder)
		}
	}
}
