"""Help with writing a card: what ``tdahub init`` guesses and writes, and the cards' schema."""
