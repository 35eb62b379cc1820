"""Join the captures of a distributed job's ranks into that of one model, and check what the ranks must share."""
