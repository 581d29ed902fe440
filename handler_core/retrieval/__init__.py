"""Training rows that can be searched by meaning. They give a prompt its nearest examples, or answer without a model."""
