"""Sound: clips in any format that libsndfile reads."""
