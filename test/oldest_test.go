package test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/shaper/shaper/internal/natstest"
)

const oldestVariable, oldestVersion = "SHAPER_TEST_OLDEST_NATS_SERVER", "v2.11.0"

// mainPaths reach all that shaper keeps in NATS, and each way that it recovers.
var mainPaths = []string{
	"TestDocumentedPermissionsAreEnough",
	"TestThreeWorkersKeepOneLimit",
	"TestCallsCutOffByACrashAreRepeatedWithTheirKeys",
	"TestDeliveryResumesAfterEachRestartOfNATS",
	"TestDeletedConsumerSendsNoHistory",
	"TestDeletedSourceStreamIsNamedAndAwaited",
	"TestOwnStoreDeletedUnderAWorker",
	"TestEverythingWorksInAFullStoreOncePublishersStop",
	"TestCoreRouteIsHandedOverWhole",
	"TestLinesShareAnEntryAndFollowItsChanges",
}

func TestOldestServer(t *testing.T) {
	oldest := os.Getenv(oldestVariable)
	if oldest == "" {
		t.Skipf("set %s to the binary from: go install github.com/nats-io/nats-server/v2@%s", oldestVariable, oldestVersion)
	}
	t.Parallel()
	version, err := exec.Command(oldest, "-v").Output()
	must(t, err)
	wantContains(t, string(version), oldestVersion)

	tests := exec.Command(os.Args[0], "-test.v", "-test.run=^("+strings.Join(mainPaths, "|")+")$")
	tests.Env = append(os.Environ(), natstest.BinaryVariable+"="+oldest)
	out, err := tests.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	for _, name := range mainPaths {
		if !strings.Contains(string(out), "--- PASS: "+name+" ") {
			t.Errorf("%s did not run", name)
		}
	}
}
