"""What a retrieval run keeps of each scored row, in place of its margins: [rows, WIDTH] whole numbers.

The first two columns are the rank of the row's image among the images when its text is the query, and the rank of its
text when its image is. Ranks count from 1, and 11 stands for any rank after 10. Then come the text's top images and
the image's top texts, each as the number of a scored row that has it, or -1 where the gallery is too small.
"""

TOP = 5
WIDTH = 2 + 2 * TOP
TOP_IMAGES, TOP_TEXTS = slice(2, 2 + TOP), slice(2 + TOP, WIDTH)
