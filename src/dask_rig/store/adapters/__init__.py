"""One adapter per array library. None imports its library until a value needs it."""
