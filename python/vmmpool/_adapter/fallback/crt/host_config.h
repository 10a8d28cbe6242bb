// CUDA's headers include crt/, which only the compiler's package has. Host code needs nothing from this one.
