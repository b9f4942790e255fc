from mmicl.api.rank import main

if __name__ == "__main__":
    main()
