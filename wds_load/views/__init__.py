"""Views: training examples that a `Mixture` makes from stored records as it loads them. No torch.

view       what every view is, and the one that leaves samples as they are stored
registry   the views by name. A new one is a class and a line there.
media      images, edits and videos, plain and in chat wordings
documents  windows of text, plain and as chat
wordings   the instructions of the chat views
"""
