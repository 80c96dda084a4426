"""The ops that a traced backward pass holds, as in `make_fx` and in `.pte` files for training."""
