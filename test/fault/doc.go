// Package fault tests the promises while workers, servers, connections and receivers fail. It runs
// three workers and a cluster of three NATS servers as processes, records a history of what was
// published and what the receiver got, and judges that history with a checker that shares no code
// with the product. Runs share no port or folder, so several can go on at once. It needs Linux.
//
//	go test ./test/fault -v -run TestPromisesHold -timeout 30m -faults 500 -seed 1
//	go test ./test/fault -v -run TestPromisesHold -faults 30 -only partition,kill -keep /tmp/logs
//
// Start with run_test.go. To cover a new feature, add an entry to routes in routes_test.go, with the
// feature's settings, its traffic and its checks. To add a fault, write a method in faults_test.go
// and put it in a lane in storm_test.go. All that the checker forgives is in allowances_test.go.
// Every check and every allowance needs a made-up history in checker_test.go that shows where it ends.
package fault
