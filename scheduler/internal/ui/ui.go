// Package ui serves the web page. Its files hold no data, so they need no key:
// the page asks for one, and reads the control routes with it.
package ui

import (
	"embed"
	"io/fs"
	"net/http"
)

//go:embed page
var files embed.FS

// policy lets the page load only its own files and call only its own scheduler. With
// trusted types the browser refuses to parse any string as HTML, so a name stays text
// even if the script has a mistake.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// Handler serves /ui and what is under it.
func Handler() http.Handler {
	page, _ := fs.Sub(files, "page") // The name is valid.
	server := http.StripPrefix("/ui", http.FileServerFS(page))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h := w.Header()
		if r.URL.Path == "/ui" {
			h.Set("Location", "ui/") // http.Redirect would make it absolute, and lose a proxy's prefix.
			w.WriteHeader(http.StatusFound)
			return
		}
		h.Set("Content-Security-Policy", policy)
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Cross-Origin-Opener-Policy", "same-origin")
		h.Set("Referrer-Policy", "no-referrer")
		h.Set("Cache-Control", "no-cache") // An upgrade must not mix old files with new.
		server.ServeHTTP(w, r)
	})
}
