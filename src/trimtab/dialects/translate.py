from trimtab.apis.translate import translate as translate
