"""Models of the memory that training needs on a GPU, and the plan that makes it fit."""
