"""One module for each family of ops. Importing it registers its kernels."""
