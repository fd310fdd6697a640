package sources

import (
	"cmp"
	"fmt"
	"strings"
	"sync"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/subject"
)

// checkSubjects refuses a subject on which the stream can never have a message.
func (b *binding) checkSubjects(cfg jetstream.StreamConfig) error {
	if consumer.OwnsStream(b.space, cfg) {
		return b.checkCapture(cfg.Subjects)
	}
	stored := storedSubjects(cfg)
	for _, s := range b.subjects {
		switch {
		case isRenamed(cfg, s) && !copiesOthers(cfg) && !subject.Overlap(s, transformed(*cfg.SubjectTransform)):
			return setupf("the subject_transform of stream %s stores %s as %s: give the route that subject, and set `stream = %q`",
				cfg.Name, s, transformed(*cfg.SubjectTransform), cfg.Name)
		case subject.Overlap(s, stored...):
		case copiesOthers(cfg), cfg.SubjectTransform != nil:
			return setupf("stream %s does not hold %s, only %s: correct `subjects`, or the stream", cfg.Name, s, strings.Join(stored, ", "))
		default:
			return setupf("stream %s does not hold %s: add it to the stream's subjects, or give it a route of its own", cfg.Name, s)
		}
	}
	return nil
}

// isRenamed reports whether a stream's transform applies to every subject that a pattern matches.
func isRenamed(cfg jetstream.StreamConfig, pattern string) bool {
	return cfg.SubjectTransform != nil && subject.Within([]string{pattern}, []string{cmp.Or(cfg.SubjectTransform.Source, ">")})
}

// copiesOthers reports whether a stream takes messages from other streams.
func copiesOthers(cfg jetstream.StreamConfig) bool { return cfg.Mirror != nil || len(cfg.Sources) > 0 }

// storedSubjects returns patterns that match every subject under which a stream stores new messages.
func storedSubjects(cfg jetstream.StreamConfig) []string {
	var stored []string
	if cfg.SubjectTransform != nil {
		stored = append(stored, transformed(*cfg.SubjectTransform))
	}
	for _, s := range cfg.Subjects {
		if !isRenamed(cfg, s) {
			stored = append(stored, s)
		}
	}
	origins := cfg.Sources
	if cfg.Mirror != nil {
		origins = []*jetstream.StreamSource{cfg.Mirror}
	}
	for _, origin := range origins {
		if len(origin.SubjectTransforms) == 0 {
			stored = append(stored, cmp.Or(origin.FilterSubject, ">"))
		}
		for _, t := range origin.SubjectTransforms {
			stored = append(stored, transformed(t))
		}
	}
	return stored
}

// transformed returns a pattern that matches all that a transform gives. A function such as
// {{split(1,-)}} can give any number of tokens, so the pattern is open from the first function on.
func transformed(t jetstream.SubjectTransformConfig) string {
	tokens := strings.Split(cmp.Or(t.Destination, t.Source, ">"), ".")
	for i, token := range tokens {
		if strings.Contains(token, "{{") || len(token) > 1 && token[0] == '$' && strings.Trim(token[1:], "0123456789") == "" {
			return strings.Join(append(tokens[:i], ">"), ".")
		}
	}
	return strings.Join(tokens, ".")
}

// checkConsumer refuses the settings under which waiting could lose a message or stall the route.
func checkConsumer(cfg jetstream.ConsumerConfig) error {
	var fault string
	switch {
	case cfg.AckPolicy != jetstream.AckExplicitPolicy:
		fault = "does not use explicit acks, so a crash would lose messages"
	case cfg.MaxDeliver > 0:
		fault = "has max_deliver, so restarts would lose messages"
	case len(cfg.BackOff) > 0:
		fault = "has a backoff, so restarts would stall and reorder messages"
	case cfg.HeadersOnly:
		fault = "delivers headers only"
	case len(cfg.PriorityGroups) > 0:
		fault = "has priority groups"
	default:
		return nil
	}
	return setupf("consumer %s %s: change that, or remove `consumer` to give the route one of its own", cfg.Name, fault)
}

// evictions names the settings by which a stream removes messages that may still wait.
func evictions(cfg jetstream.StreamConfig) []string {
	var settings []string
	add := func(name string, set bool) {
		if set {
			settings = append(settings, name)
		}
	}
	add("max_age", cfg.MaxAge > 0)
	add("max_msgs", cfg.MaxMsgs > 0 && cfg.Discard == jetstream.DiscardOld)
	add("max_bytes", cfg.MaxBytes > 0 && cfg.Discard == jetstream.DiscardOld)
	add("max_msgs_per_subject", cfg.MaxMsgsPerSubject > 0 && !cfg.DiscardNewPerSubject)
	add("allow_msg_ttl", cfg.AllowMsgTTL)
	return settings
}

// warnOfSettings names the settings under which the route runs, but may not do what its user expects.
func (b *binding) warnOfSettings(stream *jetstream.StreamInfo, reader jetstream.ConsumerConfig) {
	cfg := stream.Config
	warn := func(applies bool, text string, fields ...zap.Field) {
		if applies {
			b.warnOnce(stream, text, fields...)
		}
	}
	limits, name := evictions(cfg), zap.String("consumer", b.name)
	warn(len(limits) > 0, "the stream's retention can remove messages while they wait", zap.Strings("limits", limits))
	warn(cfg.Sealed, "the stream is sealed, so the route will get no new messages: give it another stream")
	warn(cfg.AllowMsgCounter, "the stream holds counters, so each body is the server's running total and not what was published: "+
		"read the increment from the header Nats-Incr")
	warn(reader.InactiveThreshold > 0 && cfg.Retention == jetstream.InterestPolicy,
		"if no worker runs the route for its inactive_threshold, NATS deletes the consumer, and this interest stream then discards "+
			"the route's messages: remove inactive_threshold from the consumer and from the stream's consumer_limits",
		name, zap.Duration("inactive_threshold", reader.InactiveThreshold))
	if !b.bound() {
		return
	}
	warn(reader.InactiveThreshold > 0 && cfg.Retention != jetstream.InterestPolicy,
		"if no worker runs the route for its inactive_threshold, NATS deletes the consumer, and the route waits until you create it again: "+
			"remove inactive_threshold, or `consumer`", name, zap.Duration("inactive_threshold", reader.InactiveThreshold))
	warn(reader.ReplayPolicy == jetstream.ReplayOriginalPolicy,
		"the consumer's replay_policy is original, so a backlog leaves no faster than it was published: use a consumer with instant", name)
	read := consumer.Subjects(reader)
	for _, s := range b.subjects {
		warn(!subject.Overlap(s, read...), "the consumer does not read one of the route's subjects: add that to the consumer's filter",
			name, zap.String("subject", s))
	}
}

// warned holds the warnings that this process has given, so that reloads do not repeat them.
var warned sync.Map

func (b *binding) warnOnce(stream *jetstream.StreamInfo, text string, fields ...zap.Field) {
	key := fmt.Sprint(stream.Config.Name, stream.Created.UnixNano(), text, fields)
	if _, again := warned.LoadOrStore(key, true); !again {
		b.log.Warn(text, append(fields, zap.String("stream", stream.Config.Name))...)
	}
}
