"""Models of the memory that training needs on a card, and the plan that makes it fit."""
