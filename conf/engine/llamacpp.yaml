name: llamacpp
