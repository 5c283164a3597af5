package dispatch

import (
	"time"

	"github.com/nomad-caravan/caravan/internal/replica"
	"github.com/nomad-caravan/caravan/scheduler/internal/model"
)

// receive returns a replica's next message, but skips a result that there is no memory for.
func (m *Model) receive(conn *replica.Conn, r *model.Replica) (replica.Message, error) {
	return conn.ReceiveIf(func(batch uint64, bytes int) bool {
		m.mu.Lock()
		read := m.state.Expect(time.Now(), r, batch, bytes)
		m.mu.Unlock()
		if !read {
			m.update(func(time.Time) {})
		}
		return read
	})
}
