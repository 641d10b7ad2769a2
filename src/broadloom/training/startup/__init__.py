"""What a run does before its first step: it reads its inputs, plans its job, and loads or restores its state."""
