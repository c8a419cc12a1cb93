// Uses CUDA from a goroutine, as Ollama and NVIDIA's own Go programs do.
package main

// #cgo LDFLAGS: -ldl
// #include "use_cuda.h"
import "C"

func main() {
	done := make(chan bool)
	go func() {
		C.UseCuda()
		done <- true
	}()
	<-done
}
