package stats

// Trend is the last hour of one route, as far as one worker ran it.
type Trend struct {
	Worker string `json:"worker"`
	// Points are about five seconds apart, oldest first. There are none for a time when the route ran elsewhere.
	Points []Point `json:"points"`
}

// Point is a route's traffic since the Point before, and its backlog.
type Point struct {
	// UnixMilli is the time, by the clock of the NATS server.
	UnixMilli int64 `json:"time"`
	// RateIn and RateOut are messages a second: published, and sent.
	RateIn  float32 `json:"rate_in"`
	RateOut float32 `json:"rate_out"`
	Backlog int64   `json:"backlog"`
}
