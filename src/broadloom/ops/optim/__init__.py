"""Updates of weights: AdamW in each kind of storage, and Muon's orthogonalisation."""
