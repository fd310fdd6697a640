package sources

import (
	"strconv"
	"strings"
)

// receipt is what the reply subject of a delivery says:
//
//	$JS.ACK.[domain.account.]stream.consumer.deliveries.seq.delivery.stored.pending
type receipt struct {
	seq      uint64 // in the stream
	delivery uint64 // counts all that the consumer has sent, redeliveries too
	stored   int64
	pending  int64
	address  ackAddress
}

// ackAddress is a reply subject with its stream sequence cut out. The server looks an ack up by that
// sequence alone, so the latest delivery's address serves for every message, and no reply subjects are kept.
type ackAddress struct{ head, tail string }

const ackPrefix = "$JS.ACK."

func parseReceipt(reply string) (receipt, bool) {
	skip := 7 // the tokens before seq, in the form with a domain and an account
	if dots := strings.Count(reply, "."); dots == 8 {
		skip = 5
	} else if dots < 10 {
		return receipt{}, false
	}
	at := 0
	for range skip {
		at += strings.IndexByte(reply[at:], '.') + 1
	}
	address := ackAddress{head: reply[:at]}
	var numbers [4]uint64
	for i := range numbers {
		start := at
		for ; at < len(reply) && reply[at] != '.'; at++ {
			digit := reply[at] - '0'
			if digit > 9 {
				return receipt{}, false
			}
			numbers[i] = numbers[i]*10 + uint64(digit)
		}
		if at == start {
			return receipt{}, false
		}
		if i == 0 {
			address.tail = reply[at:]
		}
		at++
	}
	return receipt{seq: numbers[0], delivery: numbers[1], stored: int64(numbers[2]), pending: int64(numbers[3]), address: address}, true
}

// each calls send with the subject for each sequence, and returns how many it sent. The subjects
// of a group are cut from one string, to save an allocation for each.
func (a ackAddress) each(seqs []uint64, send func(subject string) error) (int, error) {
	const group, maxDigits = 256, 20
	var text strings.Builder
	var digits [maxDigits]byte
	for i, seq := range seqs {
		if i%group == 0 {
			text.Reset()
			text.Grow(min(group, len(seqs)-i) * (len(a.head) + maxDigits + len(a.tail)))
		}
		start := text.Len()
		text.WriteString(a.head)
		text.Write(strconv.AppendUint(digits[:0], seq, 10))
		text.WriteString(a.tail)
		if err := send(text.String()[start:]); err != nil {
			return i, err
		}
	}
	return len(seqs), nil
}
