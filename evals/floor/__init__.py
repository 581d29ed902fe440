"""What can be made of training rows without a language model: the floor, and an index of nearest examples."""
