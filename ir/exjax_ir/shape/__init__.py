"""The shape dialect: symbolic dims, what is known about them, and the check of a call's inputs."""
