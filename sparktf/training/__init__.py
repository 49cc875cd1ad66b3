"""What happens to Keras inside a child process. Nothing here is public."""
