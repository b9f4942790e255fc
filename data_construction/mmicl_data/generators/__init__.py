"""Generated questions with exact answers, on references, relations and rules shown in context."""
