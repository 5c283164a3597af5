// Package refsearch is the slow, obvious search that the search example must equal.
package refsearch

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
)

// Top is how many hits a query gets.
const Top = 10

// Vectors returns n seeded vectors of small whole numbers. Their inner products
// are exact in any order of addition, so answers compare with no tolerance.
func Vectors(seed uint64, n, dim int) []float32 {
	random := rand.New(rand.NewPCG(seed, 0))
	vectors := make([]float32, n*dim)
	for i := range vectors {
		vectors[i] = float32(random.IntN(17) - 8)
	}
	return vectors
}

// Search returns the vectors with the largest inner products, ties to the lower id.
func Search(vectors, query []float32) (ids []int32, scores []float32) {
	type hit struct {
		id    int32
		score float64
	}
	var hits []hit
	for vector := range slices.Chunk(vectors, len(query)) {
		h := hit{id: int32(len(hits))}
		for d, x := range vector {
			h.score += float64(x) * float64(query[d])
		}
		hits = append(hits, h)
	}
	slices.SortFunc(hits, func(a, b hit) int { return cmp.Or(cmp.Compare(b.score, a.score), cmp.Compare(a.id, b.id)) })
	for len(hits) < Top {
		hits = append(hits, hit{-1, -math.MaxFloat32})
	}
	for _, h := range hits[:Top] {
		ids, scores = append(ids, h.id), append(scores, float32(h.score))
	}
	return ids, scores
}

// Check fails unless ids and scores, [Top] of each a query, are what Search gives.
func Check(vectors, queries []float32, dim int, ids []int32, scores []float32) error {
	var wantIDs []int32
	var wantScores []float32
	for query := range slices.Chunk(queries, dim) {
		i, s := Search(vectors, query)
		wantIDs, wantScores = append(wantIDs, i...), append(wantScores, s...)
	}
	if len(ids) != len(wantIDs) || len(scores) != len(wantScores) {
		return fmt.Errorf("got %d ids and %d scores, want %d of each", len(ids), len(scores), len(wantIDs))
	}
	for i := range ids {
		if ids[i] != wantIDs[i] || scores[i] != wantScores[i] {
			return fmt.Errorf("query %d, place %d: got id %d with %v, want id %d with %v", i/Top, i%Top, ids[i], scores[i], wantIDs[i], wantScores[i])
		}
	}
	return nil
}
