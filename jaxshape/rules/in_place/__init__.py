"""Changes or reads only the few entries of a large array that matter: in loop buffers, and in sparse gradients."""
