"""Models on the Hub and in other formats: uploads, cards, the original Sprout's files and Llama."""
