package chaos

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"time"
)

// serverCommand makes the test's own program the server of the model [served].
const serverCommand = "serve-prompts"

func completionOf(prompt string) string { return fmt.Sprintf(`{"choices":[{"text":%q}]}`, prompt) }

// servePrompts is an OpenAI server that answers with the prompt. It does not
// stream, so a call that is cut off can be tried again.
func servePrompts(port string) error {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /health", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("POST /v1/completions", func(w http.ResponseWriter, req *http.Request) {
		if os.Getenv("DEFECT") == failsEveryRequest {
			http.Error(w, "it is defective", http.StatusInternalServerError)
			return
		}
		var body struct{ Prompt string }
		_ = json.NewDecoder(req.Body).Decode(&body) // The client finds a wrong answer.
		time.Sleep(50 * time.Millisecond)           // So that faults find calls under way.
		fmt.Fprint(w, completionOf(body.Prompt))
	})
	return http.ListenAndServe("127.0.0.1:"+port, mux)
}
