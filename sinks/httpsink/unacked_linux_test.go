package httpsink

import (
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/sinks/internal/sinktest"
)

func TestARequestThatCrossesTheServersCloseIsKnownUnread(t *testing.T) {
	t.Parallel()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	natstest.Must(t, err)
	defer listener.Close()
	for _, read := range []bool{true, false} {
		c := &conn{socket: newSocket()}
		c.socket.Conn, err = net.Dial("tcp", listener.Addr().String())
		natstest.Must(t, err)
		server, err := listener.Accept()
		natstest.Must(t, err)
		request := []byte("request")
		if read {
			_, _ = c.socket.Write(request)
			_, _ = io.ReadFull(server, request)
		}
		server.Close()
		_, err = c.socket.Read(make([]byte, 1))
		if !read {
			_, _ = c.socket.Write(request)
		}
		c.socket.Close()
		sinktest.Equal(t, fmt.Sprint("known unread, where read is ", read), c.neverRead(err), !read)
	}
}
