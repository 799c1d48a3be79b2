"""Finding the text of tasks and of validation data in a corpus, by n-grams of words."""
