package meter

import "testing"

func TestSupervisorSeesTheWorkersCounts(t *testing.T) {
	supervisor, file, err := New()
	if err != nil {
		t.Fatal(err)
	}
	defer supervisor.Close()
	defer file.Close()
	worker, err := Open(file)
	if err != nil {
		t.Fatal(err)
	}
	if !worker.Decide() || supervisor.Decide() {
		t.Error("want only the first to decide")
	}
	first, second, third := worker.Begin(1), worker.Begin(2), worker.Begin(4)
	worker.End(second, 8, true)
	if got := supervisor.Read().Oldest; got != first {
		t.Errorf("got oldest %d, want %d while it runs", got, first)
	}
	worker.End(first, 0, false)
	worker.Close()

	got := supervisor.Read()
	want := Reading{Started: 3, Done: 1, Failed: 1, BytesIn: 7, BytesOut: 8, Oldest: third, LastActivity: got.LastActivity}
	if got != want || got.LastActivity.IsZero() {
		t.Errorf("got %+v, want %+v with a time", got, want)
	}
	if file.Truncate(0) == nil {
		t.Error("a worker can cut the page short")
	}
}
