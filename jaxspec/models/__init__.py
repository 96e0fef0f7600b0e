"""Model families. Each file holds only what makes its family different."""
