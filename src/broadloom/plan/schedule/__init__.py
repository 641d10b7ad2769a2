"""The actions of a step, for each pipeline rank."""
