package config

// The types here declare every key of the file. Their tags, which keySpec explains, drive the
// decoder and the JSON Schema alike.

type document struct {
	position
	NATS         natsTable        `toml:"nats" need:"server" doc:"How to reach a NATS server. With no url and no context, shaper runs one of its own."`
	Embedded     embeddedTable    `toml:"embedded" need:"server" doc:"The server that runs inside the worker when [nats] names no other."`
	Admin        adminTable       `toml:"admin" doc:"The read-only listener for probes, metrics and the dashboard."`
	Log          logTable         `toml:"log" doc:"Logs, which go to stderr."`
	Shutdown     shutdownTable    `toml:"shutdown" doc:"How the worker stops."`
	DeadLetter   deadLetterTable  `toml:"dead_letter" doc:"How many dead letters are kept."`
	History      historyTable     `toml:"history" doc:"The record of what became of each message, which trace and history read."`
	SharedLimits list[limitTable] `toml:"shared_limit" need:"limits" most:"10000" doc:"One budget for every route that lists it. It needs a name, and can only wait."`
	Routes       list[routeTable] `toml:"route" need:"limits" most:"10000" doc:"Takes messages from a source to a sink, within its limits."`
}

type natsTable struct {
	position
	URL         serverURL   `toml:"url" is:"secret" env:"NATS_URL" doc:"The server, or several with commas between them."`
	Context     text        `toml:"context" env:"NATS_CONTEXT" doc:"A context saved by the nats CLI."`
	Creds       namedFile   `toml:"creds" env:"NATS_CREDS" doc:"The path of a credentials file."`
	NKey        namedFile   `toml:"nkey" env:"NATS_NKEY" doc:"The path of a file with an NKey seed."`
	User        text        `toml:"user" is:"secret" env:"NATS_USER" doc:"A user name."`
	Password    text        `toml:"password" is:"secret credential" env:"NATS_PASSWORD" doc:"The user's password."`
	Token       text        `toml:"token" is:"secret credential" env:"NATS_TOKEN" doc:"An authentication token."`
	TLSCA       namedFile   `toml:"tls_ca" env:"NATS_CA" doc:"The path of the authority that signed the server's certificate, as PEM."`
	TLSCert     namedFile   `toml:"tls_cert" env:"NATS_CERT" doc:"The path of a client certificate, as PEM."`
	TLSKey      namedFile   `toml:"tls_key" env:"NATS_KEY" doc:"The path of the client certificate's key, as PEM."`
	TLSFirst    boolean     `toml:"tls_first" default:"false" doc:"Starts TLS before the server's greeting, for a server with handshake_first."`
	JSDomain    text        `toml:"js_domain" form:"token" doc:"The JetStream domain."`
	InboxPrefix text        `toml:"inbox_prefix" form:"subject" doc:"The prefix of reply subjects, in place of _INBOX."`
	Replicas    wholeNumber `toml:"replicas" min:"1" max:"5" doc:"Copies of all that shaper stores. The default is 3 on a cluster, else 1."`
	Namespace   text        `toml:"namespace" form:"name" default:"shaper" doc:"The prefix of all that shaper creates in NATS."`
}

type embeddedTable struct {
	position
	Listen  address  `toml:"listen" default:"127.0.0.1:4222" doc:"Where publishers connect. Beyond loopback it needs a token."`
	Token   text     `toml:"token" is:"secret credential" doc:"What clients must present."`
	DataDir path     `toml:"data_dir" default:"shaper-data" doc:"The folder for streams. One worker at a time can use it."`
	Sync    duration `toml:"sync" words:"always" default:"1s" doc:"The time between writes to disk, or always to write before each ack."`
}

type adminTable struct {
	position
	Listen address    `toml:"listen" default:"127.0.0.1:8480" doc:"The address of /healthz, /readyz, /metrics, /api/status and the dashboard."`
	Hosts  list[text] `toml:"hosts" most:"256" form:"host" doc:"The host names that requests may use, besides localhost and IP addresses, as for a proxy in front. Others get 403 if listen is a loopback address, or if this is set."`
}

type logTable struct {
	position
	Level  enum `toml:"level" words:"debug info warn error" default:"info" doc:"The least that is logged."`
	Format enum `toml:"format" words:"console json" doc:"The default is console on a terminal, else json."`
}

type shutdownTable struct {
	position
	Timeout duration `toml:"timeout" default:"25s" doc:"How long a clean stop may take."`
}

type deadLetterTable struct {
	position
	MaxAge   duration `toml:"max_age" doc:"Removes older dead letters. By default they are kept."`
	MaxBytes size     `toml:"max_bytes" default:"1GiB" doc:"When it is reached, only lines with a dead letter to store stop."`
}

type historyTable struct {
	position
	Enabled  boolean  `toml:"enabled" default:"true" doc:"Records each call and outcome, with no bodies."`
	MaxAge   duration `toml:"max_age" default:"3d" doc:"Removes older history."`
	MaxBytes size     `toml:"max_bytes" default:"256MiB" doc:"When it is reached, the oldest history makes way. Unless it is set, history also takes at most a sixteenth of the free storage."`
}

type routeTable struct {
	position
	Name         text             `toml:"name" is:"required" form:"name" need:"server limits" doc:"What commands, logs and metrics call the route."`
	ID           text             `toml:"id" form:"name" need:"server limits" doc:"Owns the consumer, budgets and backlog. The default is the name; set it to keep them through a rename."`
	Key          templateValue    `toml:"key" doc:"Messages with the same value wait in one line. The default is the limits' keys together, unless ordered."`
	Ordered      boolean          `toml:"ordered" default:"false" doc:"Keeps one message of a line in flight, until it is settled."`
	Priority     numberOrTemplate `toml:"priority" doc:"A number or a template. Where lines compete for a limit, the higher goes first. The default is 0."`
	MaxWait      duration         `toml:"max_wait" doc:"The age, from publication, past which a message expires. By default none does, and a caller waits 30s."`
	Expired      enum             `toml:"expired" words:"dead_letter drop" default:"dead_letter" doc:"What becomes of a message older than max_wait."`
	NotBefore    templateValue    `toml:"not_before" doc:"A template of when a message joins its line: a time with a zone, a Unix time, or a duration after publication."`
	Hours        list[text]       `toml:"hours" most:"64" doc:"When calls may start, such as mon-fri 08:00-21:00. With no days, a span is for every day."`
	Timezone     templateValue    `toml:"timezone" doc:"A template of the time zone of hours. The default is UTC."`
	Collapse     collapseTable    `toml:"collapse" doc:"Sends only the newest of a line's waiting messages that share a key."`
	Lookup       lookupTable      `toml:"lookup" doc:"Gives each tenant its own values, such as a token, a URL or a rate, from a NATS KV bucket."`
	SharedLimits list[text]       `toml:"shared_limits" most:"64" form:"name" doc:"The names of the shared limits that also apply."`
	Source       sourceTable      `toml:"source" is:"required" doc:"Where messages come from."`
	Limits       list[limitTable] `toml:"limit" most:"64" doc:"A message leaves when all of its limits allow it."`
	Retry        retryTable       `toml:"retry" doc:"How failed calls are repeated."`
	Sink         sinkTable        `toml:"sink" is:"required" need:"" doc:"Where messages go."`

	// shared holds the limits that SharedLimits names, once they have been found.
	shared []*limitTable
}

type lookupTable struct {
	position
	Bucket text          `toml:"bucket" is:"required" form:"bucket" need:"server" doc:"The KV bucket. Each value is a JSON object, which {lookup.path.to.field} reads."`
	Key    templateValue `toml:"key" doc:"A template of a message's key in the bucket. The default is the key of its line."`
}

type sourceTable struct {
	position
	Type     enum       `toml:"type" is:"selector" words:"jetstream core http" default:"jetstream" doc:"A stream keeps messages until they are settled. Core messages wait in memory. HTTP callers wait for the answer."`
	Subjects list[text] `toml:"subjects" for:"jetstream core" most:"256" form:"filter" doc:"The subjects to take. With a stream, leaving them out takes all of it."`
	Stream   text       `toml:"stream" for:"jetstream" form:"token" doc:"The stream, which is created if it is missing. By default it is found by subject."`
	Consumer text       `toml:"consumer" for:"jetstream" form:"token" doc:"An existing pull consumer to bind to. By default the route has its own."`
	Deliver  enum       `toml:"deliver" for:"jetstream" words:"all new" doc:"Where a new route starts. The default is all, unless that could send history again."`
	AckWait  duration   `toml:"ack_wait" for:"jetstream" default:"30s" doc:"How long the server waits for a sign of life before it sends a message again."`
	MaxBytes size       `toml:"max_bytes" for:"core http" default:"256MiB" doc:"The most that waits in memory. Past it, the longest line's newest message is dropped, or a caller gets 503."`
	Listen   address    `toml:"listen" for:"http" is:"required" doc:"The host and port at which every worker takes callers. Beyond loopback it needs a token."`
	Token    text       `toml:"token" for:"http" is:"secret credential" doc:"What callers must send as Shaper-Token."`
}

type limitTable struct {
	position
	Algorithm  enum                `toml:"algorithm" is:"required selector" words:"leaky_bucket token_bucket fixed_window sliding_window" doc:"How calls are spread over time."`
	Name       text                `toml:"name" form:"name" doc:"What commands and status call the limit."`
	Rate       rate                `toml:"rate" is:"required lookup" doc:"A count and a period, such as 100/s, 20/10s or 10,000/day."`
	Key        templateValue       `toml:"key" doc:"A template. Each of its values has a budget of its own."`
	Cost       numberOrTemplate    `toml:"cost" min:"1" doc:"What a message spends: a number, a template, or a sum such as {size}/4 + {json.max_tokens|1000}. The default is 1 for each call."`
	ActualCost actualCost          `toml:"actual_cost" doc:"What the call really spent, from the body of its answer, such as {answer.usage.total_tokens}. It corrects the charge."`
	Overflow   enum                `toml:"overflow" words:"wait drop dead_letter" doc:"What becomes of messages published faster than the limit. The default is wait, or dead_letter with a capacity."`
	Margin     duration            `toml:"margin" min:"0" doc:"Room for network jitter. For an http sink the default is 1% of the period, at most 250ms; otherwise 0."`
	Capacity   wholeNumber         `toml:"capacity" for:"leaky_bucket" is:"lookup" min:"1" doc:"How many the bucket holds. Without it, it never overflows."`
	Burst      wholeNumber         `toml:"burst" for:"token_bucket" is:"required lookup" min:"1" doc:"How many may leave at once."`
	Warmup     duration            `toml:"warmup" for:"leaky_bucket token_bucket" min:"0" doc:"The time over which the rate climbs from a third to full."`
	Align      enum                `toml:"align" for:"fixed_window" words:"clock first_message" default:"clock" doc:"What starts a window."`
	Timezone   text                `toml:"timezone" for:"fixed_window" doc:"The IANA zone of the clock, such as Europe/Berlin. The default is UTC."`
	Slots      wholeNumber         `toml:"slots" for:"sliding_window" min:"1" max:"1000000" doc:"The most instants that the window remembers. The default is 1000."`
	Overrides  list[overrideTable] `toml:"override" doc:"Another rate, burst or capacity for one value of the key."`

	// bucket is the lookup bucket of the first route that has the limit.
	bucket string
}

type overrideTable struct {
	position
	Key      limitKey    `toml:"key" is:"required" doc:"The exact value of the limit's key."`
	Rate     rate        `toml:"rate" doc:"The rate for this key."`
	Burst    wholeNumber `toml:"burst" for:"token_bucket" min:"1" doc:"The burst for this key."`
	Capacity wholeNumber `toml:"capacity" for:"leaky_bucket" min:"1" doc:"The capacity for this key."`
}

type collapseTable struct {
	position
	Key     templateValue `toml:"key" is:"required" doc:"A template. A message supersedes the waiting ones of its line that have the same value."`
	Wait    duration      `toml:"wait" min:"0" default:"0s" doc:"Holds the newest message until its key has been quiet for so long."`
	Longest duration      `toml:"longest" doc:"The most that wait holds a busy key. The default is ten times wait."`
}

type retryTable struct {
	position
	Attempts   wholeNumber `toml:"attempts" min:"1" max:"1000000" default:"12" doc:"The most calls for a message, the first included."`
	Backoff    duration    `toml:"backoff" default:"1s" doc:"The first wait, which doubles and is jittered."`
	MaxBackoff duration    `toml:"max_backoff" default:"5m" doc:"The longest wait."`
}

type sinkTable struct {
	position
	Type              enum            `toml:"type" is:"required selector" words:"http nats jetstream file" doc:"An API, a core publish, a publish that a stream must ack, or JSON Lines."`
	Subject           templateValue   `toml:"subject" for:"nats jetstream" is:"required" use:"subject" doc:"A template of the subject to publish to."`
	Path              path            `toml:"path" for:"file" words:"-" default:"-" doc:"The file to append to, or - for stdout."`
	URL               templateValue   `toml:"url" for:"http" is:"required secret" use:"url" doc:"A template of the URL to call."`
	Method            enum            `toml:"method" for:"http" words:"POST PUT PATCH DELETE GET HEAD OPTIONS" default:"POST" doc:"The HTTP method."`
	Headers           templateTable   `toml:"headers" for:"http" is:"secret" use:"header" doc:"Headers to send, as a table of templates."`
	Timeout           duration        `toml:"timeout" for:"http" default:"60s" doc:"Bounds a call, to the last byte of its answer."`
	Concurrency       wholeNumber     `toml:"concurrency" for:"http" min:"1" max:"100000" doc:"A hard cap on the calls in flight. By default there are as many as the limits need, up to 4,096."`
	ConcurrencyPerKey wholeNumber     `toml:"concurrency_per_key" for:"http" min:"1" max:"100000" doc:"A hard cap for one line. By default a line leaves room for the others."`
	ForwardHeaders    list[text]      `toml:"forward_headers" for:"http" form:"header" doc:"The message's headers that are passed on. The default is Content-Type, traceparent and tracestate."`
	IdempotencyHeader text            `toml:"idempotency_header" for:"http" is:"emptiable" form:"header" default:"Idempotency-Key" doc:"Carries the message's ID. An empty name leaves it out."`
	BasicAuth         basicAuthTable  `toml:"basic_auth" for:"http" doc:"A user and password for the Authorization header."`
	OAuth2            oauth2Table     `toml:"oauth2" for:"http" doc:"Gets a bearer token with the client credentials grant."`
	Sign              signTable       `toml:"sign" for:"http" doc:"Signs each call just before it leaves."`
	AllowNetworks     list[network]   `toml:"allow_networks" for:"http" most:"256" doc:"The networks, as CIDRs, that a host from a lookup may be in although they are not public."`
	TLSCA             namedFile       `toml:"tls_ca" for:"http" doc:"The path of an authority to trust as well as the system's, as PEM."`
	TLSCert           namedFile       `toml:"tls_cert" for:"http" doc:"The path of a client certificate, as PEM."`
	TLSKey            namedFile       `toml:"tls_key" for:"http" doc:"The path of the client certificate's key, as PEM."`
	Body              templateValue   `toml:"body" for:"http" is:"secret emptiable" doc:"A template of the body, in which {body} is the message's own. An empty one sends none."`
	JSONDefaults      jsonTable       `toml:"json_defaults" for:"http" is:"secret" doc:"Like json, but adds its fields to the message's own object, where that lacks them."`
	Form              templateTable   `toml:"form" for:"http" is:"secret" doc:"Builds a URL-encoded body from a table of templates."`
	JSON              jsonTable       `toml:"json" for:"http" is:"secret" doc:"Builds a JSON body from a table of templates, numbers, booleans, lists and tables."`
	Batch             batchTable      `toml:"batch" for:"http" doc:"Sends a line's messages as one JSON array."`
	Results           templateValue   `toml:"results" for:"http" use:"subject" doc:"A template of the subject on which each final outcome is published."`
	ThrottleScope     enum            `toml:"throttle_scope" for:"http" words:"key route" default:"key" doc:"What pauses when the API asks to slow down."`
	Rules             list[ruleTable] `toml:"rule" for:"http" most:"256" doc:"Gives some answers another meaning. The first rule that matches wins."`
}

type basicAuthTable struct {
	position
	User     text `toml:"user" is:"required secret emptiable lookup" doc:"The user name."`
	Password text `toml:"password" is:"secret credential lookup" doc:"The password."`
}

type oauth2Table struct {
	position
	TokenURL     text          `toml:"token_url" is:"required secret lookup" use:"url" doc:"Where tokens are issued."`
	ClientID     text          `toml:"client_id" is:"required secret lookup" doc:"The client's ID."`
	ClientSecret text          `toml:"client_secret" is:"required secret credential lookup" doc:"The client's secret."`
	Scopes       list[text]    `toml:"scopes" is:"lookup" doc:"The scopes to ask for."`
	Params       templateTable `toml:"params" is:"secret" doc:"More fields for the token request, such as audience."`
	Header       text          `toml:"header" form:"header" doc:"The header that carries the token. The default is Authorization, with Bearer before the token."`
}

type signTable struct {
	position
	Scheme   enum `toml:"scheme" is:"selector" words:"standard_webhooks hmac_sha256" default:"standard_webhooks" doc:"The Standard Webhooks specification, or an HMAC of the body alone."`
	Secret   text `toml:"secret" is:"required secret credential lookup" doc:"For standard_webhooks, base64 with or without whsec_; several with spaces between them give a signature each."`
	Header   text `toml:"header" for:"hmac_sha256" form:"header" default:"X-Signature" doc:"The header that carries the signature."`
	Prefix   text `toml:"prefix" for:"hmac_sha256" doc:"What goes before the signature, such as sha256=."`
	Encoding enum `toml:"encoding" for:"hmac_sha256" words:"hex base64" default:"hex" doc:"How the signature is written."`
}

type batchTable struct {
	position
	Size wholeNumber `toml:"size" is:"required" min:"1" max:"100000" doc:"The most messages in a call."`
	Wait duration    `toml:"wait" default:"1s" doc:"How long the first of them waits for the rest."`
	Wrap text        `toml:"wrap" doc:"Puts the array in an object, under this name."`
}

type ruleTable struct {
	position
	Status       list[statusRange] `toml:"status" min:"100" max:"599" doc:"Matches any of these: status codes, classes such as 5xx, or ranges such as 500-504."`
	BodyContains text              `toml:"body_contains" doc:"Matches an answer with this text in it."`
	JSON         text              `toml:"json" doc:"A dotted path into the answer, to compare with equals."`
	Equals       scalar            `toml:"equals" doc:"The text, number or boolean that must be at json."`
	Error        enum              `toml:"error" words:"timeout connection" doc:"Matches a call that got no answer."`
	Items        text              `toml:"items" doc:"The dotted path of a list in the answer to a batch. Only the messages that its items name get the outcome."`
	ItemIndex    text              `toml:"item_index" doc:"The path, in an item, of its message's index in the batch, counted from 0."`
	ItemID       text              `toml:"item_id" doc:"The path, in an item, of a value that equals message_id."`
	MessageID    templateValue     `toml:"message_id" doc:"A template of the value by which item_id names a message."`
	Outcome      enum              `toml:"outcome" is:"required" words:"delivered retry throttled outage dead_letter drop" doc:"What a match means."`
}
