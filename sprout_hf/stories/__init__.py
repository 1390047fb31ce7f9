"""An optional part: instructions for stories, their token weights, rewards and scores, and guided decoding."""
